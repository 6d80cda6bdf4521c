"""The commands of `kvferry`, and the simulated ranks that they run. `_main.py` calls them."""
