"""From the ranks' summaries to the job's figures."""
