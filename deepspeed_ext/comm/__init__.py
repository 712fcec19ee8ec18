"""Process groups, collectives, streams, and the checks between ranks. Knows nothing of gradients."""
