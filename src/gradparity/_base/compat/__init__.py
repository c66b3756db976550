"""Every private or version-dependent torch name, one module for each subject."""
