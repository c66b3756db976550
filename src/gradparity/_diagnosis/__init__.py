"""Why a tensor is wrong, and where that starts."""
