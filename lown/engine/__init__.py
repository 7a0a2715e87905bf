"""From requests to results: planning, scheduling, caches and forwards."""
