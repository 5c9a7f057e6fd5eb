"""What tasks share: the Task class, the pool and its edge, readers, answers and card art."""
