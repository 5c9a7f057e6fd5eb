"""What every task needs: the Task class, the pool, and the check of what a task returns."""
