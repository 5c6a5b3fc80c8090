"""The stages of a compile. `driver.py` runs them in order."""
