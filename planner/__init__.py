"""A planner's model and checkpoint, and the functions and policies that sample from them. Knows no simulator."""
