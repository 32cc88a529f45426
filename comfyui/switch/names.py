"""The names by which the switch is reached from outside. `tacit run` imports them without torch."""

VARIABLE = "TACIT_ACCELERATE"
SETTING = "Tacit.Accelerate"
"""nodes/web/settings.js declares it."""
PROMPT_FLAG = "tacit_accelerate"
"""In a prompt's `extra_data`, it turns the switch on for that prompt."""
ROUTE = "tacit/accelerate"
"""A server that answers here knows that flag."""
