"""The networks of an agent, and their losses."""
