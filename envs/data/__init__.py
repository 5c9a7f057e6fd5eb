"""Users' files, answers, rewards and tools. The card games never import it."""
