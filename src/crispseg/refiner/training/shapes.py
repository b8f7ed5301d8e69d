"""Procedural shapes, as (B, 1, size, size) coverage in 0..1."""

from __future__ import annotations

import math

import cv2
import numpy as np
import torch
from torch import Tensor

from crispseg.refiner.training.random_fields import RandomFields


def _compute_coverage(distance: Tensor) -> Tensor:
    """Antialias a shape from its signed distance, which is positive inside."""
    return (distance + 0.5).clamp(0, 1)


def _compute_level_distance(field: Tensor) -> Tensor:
    """Approximate the signed distance to the zero level set of `field`."""
    return field / (torch.hypot(*torch.gradient(field, dim=(2, 3))) + 1e-5)


def sample_blobs(random: RandomFields) -> Tensor:
    sigma = random.sample_log_uniform(4, 70)
    field = random.sample_fractal_noise(sigma, random.sample_uniform(0.03, 0.45))
    return _compute_coverage(_compute_level_distance(field - random.sample_uniform(0, 0.8) - 4 / sigma))


def sample_body(random: RandomFields) -> Tensor:
    """Sample an ellipse or a rectangle."""
    x, y = random.sample_coordinates(0.6, 0.45 * random.size)
    radius = random.sample_log_uniform(0.1 * random.size, 0.7 * random.size)
    x_radius, y_radius = radius, radius * random.sample_log_uniform(0.3, 1.5)
    ellipse = _compute_level_distance(1 - torch.hypot(x / x_radius, y / y_radius))
    rectangle = torch.minimum(x_radius - (x + y * random.sample_uniform(-0.3, 0.3)).abs(), y_radius - y.abs())
    return _compute_coverage(torch.where(random.sample_flags(0.6), ellipse, rectangle))


def sample_limbs(random: RandomFields, count: int = 8) -> Tensor:
    """Sample elongated parts, such as legs, leaves or poles, that radiate from one center or are scattered."""
    x, y = random.sample_coordinates(0, 0.35 * random.size)
    spread = random.sample_log_uniform(3, 0.5 * random.size)
    x, y = (axis - spread * random.sample_normal(count) for axis in (x, y))
    angle = random.sample_uniform(0, 2 * math.pi) + random.sample_normal(count) * random.sample_log_uniform(0.1, 6)
    length = random.sample_log_uniform(12, 120) * random.sample_uniform(0.5, 1.3, count)
    along, across = (x * angle.cos() + y * angle.sin()) / length, y * angle.cos() - x * angle.sin()
    across = across + length * along.square() * random.sample_normal(count) * random.sample_uniform(0, 0.25)
    profile = 1 + random.sample_uniform(0, 0.8) * (along * random.sample_log_uniform(3, 30) - 2).sin()
    radius = random.sample_log_uniform(1.2, 12) * random.sample_log_uniform(0.5, 1.5, count) * profile
    distance = torch.minimum(radius - across.abs(), (0.5 - (along - 0.5).abs()) * length)
    is_present = random.sample_uniform(0, 1, count) < random.sample_uniform(0.3, 1)
    return (_compute_coverage(distance) * is_present).amax(1, keepdim=True)


def sample_curve_distance(random: RandomFields) -> Tensor:
    """Sample the unsigned distance to long, winding curves."""
    x, _ = random.sample_coordinates(1, 0.4 * random.size)
    sigma = random.sample_log_uniform(12, 50)
    field = random.sample_fractal_noise(sigma, random.sample_uniform(0.05, 0.45)) + x / random.sample_log_uniform(
        8, 200
    )
    gaps = 8 * (-random.sample_noise(25) - random.sample_uniform(0, 2)).clamp(min=0)
    return _compute_level_distance(field).abs() + gaps.square()


def sample_object(random: RandomFields) -> Tensor:
    """Sample a union of blobs, bodies and limbs, with holes and a rough outline."""
    shape = sample_blobs(random) * random.sample_flags(0.4)
    shape = shape.maximum(sample_body(random) * random.sample_flags(0.6))
    shape = shape.maximum(sample_limbs(random) * random.sample_flags(0.5))
    shape = torch.where(shape.mean((2, 3), keepdim=True) < 0.01, sample_body(random), shape)
    shape = shape * (1 - sample_limbs(random, 3) * random.sample_flags(0.15))
    sigma = random.sample_log_uniform(2, 16)
    return random.warp(shape, random.sample_noise(sigma, 2) * sigma * random.sample_uniform(-0.1, 0.5).clamp(min=0))


def simplify_to_polygons(masks: Tensor, tolerances: Tensor) -> Tensor:
    """Replace each outline by a Douglas-Peucker polygon. Samples whose tolerance is 0 are unchanged."""
    planes = masks.byte().cpu().numpy()
    for (plane,), tolerance in zip(planes, tolerances.flatten().tolist(), strict=True):
        if tolerance:
            contours, _ = cv2.findContours(plane, cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE)
            polygons = [cv2.approxPolyDP(contour, tolerance, True) for contour in contours]
            plane[:] = cv2.fillPoly(np.zeros_like(plane), polygons, (1,)) if polygons else 0
    return torch.from_numpy(planes).to(masks)
