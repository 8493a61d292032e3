"""From the job's figures to the sentences that say what they mean."""
