"""Pure functions from the model to results. Each rank is summarised alone, then the job."""
