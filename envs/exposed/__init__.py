"""The built-in tasks for other libraries: as VMAS scenarios and PettingZoo environments."""
