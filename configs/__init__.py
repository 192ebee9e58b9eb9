"""Packaged configs: `pgf fit --config NAME` reads NAME.yaml from here."""
