"""Everything that needs torch: from a recorded graph at the bottom to a whole job at the top."""
