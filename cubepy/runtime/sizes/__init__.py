"""Sizes that vary from call to call: symbols while a function is planned, and a table of expressions in its plan."""
