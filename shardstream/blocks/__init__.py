"""Elements as columns, and what is known of them in advance."""
