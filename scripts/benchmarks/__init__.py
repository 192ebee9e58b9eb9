"""Each case returns its seconds. Cases import what they use by themselves, so that peak memory is their own."""
