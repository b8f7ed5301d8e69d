"""The learned refiner: a small class-agnostic network that corrects one label's mask against the rest."""
