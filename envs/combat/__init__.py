"""A batched simulator of SMAC's battles. It is not StarCraft II, and its scores are not SMAC's."""
