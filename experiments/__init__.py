"""Experiments on toy manifolds and vehicles, which show why the order of guidance and denoising matters."""
