"""Everything that is particular to one provider."""
