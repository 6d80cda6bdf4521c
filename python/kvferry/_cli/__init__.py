"""The subcommands of `kvferry`, and the synthetic ranks that they run. `_main.py` calls them."""
