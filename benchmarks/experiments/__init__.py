"""The experiments of the Modular GP and HetMOGP papers."""
