"""How each kind of output is measured."""
