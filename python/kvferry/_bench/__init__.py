"""The suites of `kvferry bench`, with one or two modules for each suite."""
