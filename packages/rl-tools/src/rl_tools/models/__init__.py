"""The networks of an agent, and its losses."""
