"""The parts of `import`."""
