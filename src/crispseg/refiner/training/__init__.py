"""Training the refiner on synthetic scenes, and fine-tuning it on labeled images."""
