"""The accuracy of `refine_instances` on the objects of the benchmark."""
