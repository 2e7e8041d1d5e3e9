"""The CPU provider, and the compiled custom operators that stand in for a step's heaviest regions."""
