"""Speed measurements. Contenders take turns in one run, so that they share the noise of the machine."""
