"""Plans: how dispatches are captured, given memory and barriers, and run again."""
