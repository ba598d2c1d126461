"""WorkTile schedulers: each gives a persistent CTA its next work tile."""
