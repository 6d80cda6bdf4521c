"""The suites of `kvferry bench`, one module or two for each."""
