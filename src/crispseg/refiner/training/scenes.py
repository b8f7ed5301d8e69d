"""Synthetic scenes with known masks: layers of procedural shapes, filled with photo textures."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from crispseg.refiner.training import shapes
from crispseg.refiner.training.photos import PhotoBank
from crispseg.refiner.training.random_fields import RandomFields


class Scenes(NamedTuple):
    images: Tensor
    """(B, C, size, size) in 0..1."""
    masks: Tensor
    """(B, 1, size, size): the label's coverage."""
    confusion: Tensor
    """(B, 1, size, size): a random value for each object, so that a simulated model can mistake whole objects."""

    def select(self, condition: Tensor, other: Scenes) -> Scenes:
        """Take the samples of `other` where `condition` is true."""
        return Scenes(*(torch.where(condition, new, old) for old, new in zip(self, other, strict=True)))


def sample_scenes(random: RandomFields, photos: PhotoBank, photo_fraction: float) -> Scenes:
    """Sample scenes, of which `photo_fraction` are unedited photos whose mask is a union of their own segments."""
    scenes = _sample_background(random, photos)
    kind = random.sample_uniform(0, 1)
    composed = _add_objects(random, photos, scenes)
    composed = composed.select(kind < 0.2, _add_faint_region(random, photos, scenes))
    composed = composed.select(kind > 0.85, _add_faint_curves(random, photos))
    composed = composed._replace(masks=_annotate_masks(random, composed.masks))
    scenes = composed.select(random.sample_flags(photo_fraction), _sample_segmented_photos(random, photos))
    return scenes._replace(images=_simulate_camera(random, scenes.images))


def _sample_texture(random: RandomFields, photos: PhotoBank) -> Tensor:
    texture, _ = photos.sample_crops(random, random.sample_log_uniform(0.3, 1.6))
    mean, count = texture.mean((2, 3), keepdim=True), photos.channel_count
    tint = random.sample_normal(count) * random.sample_log_uniform(0.01, 0.25) + random.sample_uniform(-0.15, 0.15)
    contrast = random.sample_uniform(0.1, 1.3) * random.sample_flags(0.95)
    grain = random.sample_noise(random.sample_log_uniform(0.4, 3)) * random.sample_log_uniform(0.005, 0.12)
    return ((mean + tint).clamp(0.04, 0.96) + (texture - mean) * contrast + grain * random.sample_flags(0.3)).clamp(
        0, 1
    )


def _paste_layer(random: RandomFields, scenes: Scenes, shape: Tensor, texture: Tensor, label: Tensor | float) -> Scenes:
    alpha = random.blur(shape, random.sample_log_uniform(0.25, 0.9))
    # Shadows and rims make edges beside the true boundary.
    shadow = random.warp(random.blur(shape, random.sample_log_uniform(0.7, 6)), 3 * random.sample_normal(2))
    images = scenes.images * (1 - shadow * random.sample_uniform(0, 0.7) * random.sample_flags(0.25))
    rim = 1 - random.blur(shape, random.sample_log_uniform(1, 8))
    texture = texture * (1 + rim * random.sample_uniform(-1, 0.6) * random.sample_flags(0.4))
    visibility = (0.4 * random.sample_noise(20) + random.sample_uniform(0.1, 0.8)).clamp(0, 1)
    alpha = alpha * torch.where(random.sample_flags(0.15), visibility, 1)
    return Scenes(
        images.lerp(texture, alpha),
        scenes.masks + (label - scenes.masks) * shape,
        scenes.confusion + (random.sample_normal() - scenes.confusion) * shape,
    )


def _sample_background(random: RandomFields, photos: PhotoBank) -> Scenes:
    images = _sample_texture(random, photos)
    scenes = Scenes(images, torch.zeros_like(images[:, :1]), torch.zeros_like(images[:, :1]))
    for _ in range(2):
        shape = shapes.sample_object(random) * random.sample_flags(0.35)
        scenes = _paste_layer(random, scenes, shape, _sample_texture(random, photos), 0.0)
    return scenes


def _add_objects(random: RandomFields, photos: PhotoBank, scenes: Scenes) -> Scenes:
    """Add an object that has differently colored parts, an occluder, and thin curves."""
    texture = _sample_texture(random, photos)
    scenes = _paste_layer(random, scenes, shapes.sample_object(random), texture, 1.0)
    for _ in range(2):
        is_inside = random.sample_flags(0.7)
        part = shapes.sample_object(random) * random.sample_flags(0.4) * torch.where(is_inside, scenes.masks, 1)
        label = (is_inside | random.sample_flags(0.4)).float()
        scenes = _paste_layer(random, scenes, part, _sample_texture(random, photos), label)
    curves = (random.sample_log_uniform(0.7, 3.5) + 0.5 - shapes.sample_curve_distance(random)).clamp(0, 1)
    is_labeled = random.sample_flags(0.4)
    curves = curves * random.sample_flags(0.25) * torch.where(is_labeled, 1, 1 - scenes.masks)
    texture = torch.where(is_labeled, texture, _sample_texture(random, photos))
    return _paste_layer(random, scenes, curves, texture, is_labeled.float())


def _add_faint_region(random: RandomFields, photos: PhotoBank, scenes: Scenes) -> Scenes:
    """Add a region with a diffuse or invisible edge, which is annotated with a smooth outline."""
    shape = torch.where(random.sample_flags(0.7), shapes.sample_body(random), shapes.sample_blobs(random))
    offsets = random.sample_noise(14, 2) * random.sample_uniform(0, 7) + random.sample_noise(
        4, 2
    ) * random.sample_uniform(-1, 1.7).clamp(min=0)
    shape = random.warp(random.blur(shape, 2), offsets)
    shape = random.blur(shape, random.sample_log_uniform(0.5, 2)).round()
    ragged = random.warp(
        shape, random.sample_noise(random.sample_log_uniform(1.5, 12), 2) * random.sample_uniform(1, 6)
    )
    alpha = random.blur(ragged, random.sample_log_uniform(1.5, 16)) ** random.sample_log_uniform(0.5, 4)
    alpha = alpha * (random.sample_noise(random.sample_log_uniform(1, 5)) * random.sample_uniform(0, 0.4)).exp().clamp(
        max=1
    )
    alpha = alpha * (random.sample_uniform(0, 1) + 0.25 * random.sample_noise(16)).clamp(0, 1)
    background = random.blur(scenes.images, random.sample_log_uniform(0.3, 20))
    images = background.lerp(random.blur(_sample_texture(random, photos), random.sample_log_uniform(0.3, 4)), alpha)
    hairs = (1.3 - shapes.sample_curve_distance(random)).clamp(0, 1) * random.sample_uniform(-0.8, 0.6).clamp(min=0)
    images = images * (1 - hairs)
    speckle = random.sample_noise(random.sample_log_uniform(0.6, 3)) * random.sample_uniform(0, 0.4)
    return Scenes(images * (1 + speckle * random.sample_flags(0.4)), shape, scenes.confusion * 0.5)


def _add_faint_curves(random: RandomFields, photos: PhotoBank) -> Scenes:
    """Draw thin curves of varying contrast, such as cracks or vessels, on a grainy surface."""
    images = _sample_texture(random, photos)
    images = images.lerp(images.mean((2, 3), keepdim=True), random.sample_uniform(0.2, 1))
    distance = shapes.sample_curve_distance(random)
    distance = torch.where(random.sample_flags(0.4), distance.minimum(shapes.sample_curve_distance(random)), distance)
    radius = random.sample_log_uniform(0.8, 3.5) * (0.2 * random.sample_noise(10)).exp()
    visible_radius = radius * random.sample_uniform(0.45, 1.1) * (0.25 * random.sample_noise(2.5)).exp()
    contrast = random.sample_log_uniform(0.1, 0.6) * (1 + 0.4 * random.sample_noise(random.sample_log_uniform(2, 15)))
    alpha = 0.5 ** (distance / visible_radius).square().clamp(max=30) * contrast.clamp(0, 1)
    images = images.lerp(random.sample_flags(0.3).float(), alpha)
    grain = random.sample_noise(random.sample_log_uniform(0.4, 1.3)) * random.sample_log_uniform(0.015, 0.14)
    spots = (random.sample_noise(random.sample_log_uniform(0.8, 3)).abs() - 2).clamp(0, 1) * random.sample_normal()
    masks = (radius + 0.5 - distance).clamp(0, 1)
    return Scenes(images * (1 + grain + 0.3 * spots), masks, torch.zeros_like(masks))


def _sample_segmented_photos(random: RandomFields, photos: PhotoBank) -> Scenes:
    images, segments = photos.sample_crops(random, random.sample_log_uniform(0.6, 1.6))
    # The segments at a few nearby pixels form the label.
    centers = random.sample_uniform(0.2, 0.8, 2)[..., None] + random.sample_normal(2, 3)[:, :, None] * 0.15
    rows, columns = (centers.flatten(2).clamp(0, 0.999) * random.size).long().unbind(1)
    chosen = segments.flatten(1).gather(1, rows * random.size + columns)
    chosen = torch.where(
        random.sample_uniform(0, 1, 9).flatten(1) < random.sample_uniform(0, 1)[:, 0, 0], chosen, chosen[:, :1]
    )
    masks = random.blur((segments == chosen[:, :, None, None]).any(1, keepdim=True).float(), 0.9).round()
    confusion = random.sample_normal(photos.segment_count).flatten(1).gather(1, segments.flatten(1))
    return Scenes(images, masks, confusion.view_as(masks))


def _annotate_masks(random: RandomFields, masks: Tensor) -> Tensor:
    """Imitate annotators, who follow edges within a pixel or two, smooth them, or click polygons."""
    is_loose = random.sample_flags(0.35)
    amplitude = torch.where(is_loose, random.sample_uniform(0.2, 0.9), random.sample_uniform(0, 0.3))
    masks = random.warp(masks, random.sample_noise(random.sample_log_uniform(2, 10), 2) * amplitude)
    loose = random.blur(masks, random.sample_uniform(0.5, 1.3)) > random.sample_uniform(0.25, 0.55)
    masks = torch.where(is_loose, loose, masks > 0.5).float()
    return shapes.simplify_to_polygons(masks, random.sample_uniform(0.6, 1.3) * random.sample_flags(0.15))


def _simulate_camera(random: RandomFields, images: Tensor) -> Tensor:
    luminance = images.mean(1, keepdim=True)
    chroma = random.blur(images - luminance, random.sample_uniform(0.2, 1.3)) * random.sample_flags(0.85)
    images = luminance + chroma * random.sample_uniform(0.4, 1.3)
    blurred = random.blur(images, random.sample_uniform(0.5, 1.3))
    images = images.lerp(blurred, random.sample_uniform(-0.8, 1.5).clamp(max=1) * random.sample_flags(0.5))
    illumination = random.sample_uniform(0.5, 1.2) * (random.sample_noise(30) * random.sample_uniform(0, 0.2)).exp()
    noise = random.sample_noise(random.sample_log_uniform(0.3, 1), images.shape[1])
    noise = torch.where(random.sample_flags(0.7), noise[:, :1], noise) * random.sample_log_uniform(0.001, 0.04)
    return (images * illumination + noise).clamp(0, 1)
