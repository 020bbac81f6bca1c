"""What the front end and the engine say to each other. They share nothing else."""
