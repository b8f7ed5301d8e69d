"""The accuracy of `refine_video` on labeled clips."""
