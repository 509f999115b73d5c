"""The form for a new job: its fields, and the conversion between their values and a spec."""
