"""One module per illustrated view, each with `page(result)`."""
