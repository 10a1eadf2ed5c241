"""The compiled loop: environment, replay and updates in one program, for one seed or many."""
