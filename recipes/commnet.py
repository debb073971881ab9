from commrl.recipes.baselines import talking as parts  # noqa: F401
