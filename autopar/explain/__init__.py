"""Why a plan is as it is, as data. `autopar.report` puts it in words."""
