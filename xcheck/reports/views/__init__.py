"""One module per kind of result, named by its `view`, with a function `document(result)`."""
