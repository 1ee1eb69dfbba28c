"""The rules, a file for each subject. `preflight.run.RULES` lists them in the order of the report."""
