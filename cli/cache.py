"""`selfjig cache`."""

import click


@click.command()
@click.option("--clear", is_flag=True, help="Delete the stored features, adapted extractors and unpacked TFDS sets.")
def cache(clear: bool) -> None:
    """Show where features are kept, or clear them.

    SELFJIG_CACHE moves the directory. SELFJIG_CACHE_MB bounds the features, and 0 turns them off.
    """
    from selfjig_tf.features import cache as feature_cache

    if clear:
        feature_cache.clear_cache()
    file = feature_cache.get_cache_path()
    used_bytes = file.stat().st_size if file.exists() else 0
    click.echo(
        f"{file.parent}: {used_bytes / 2**20:.1f} of {feature_cache.get_size_limit() / 2**20:.0f} MB of features"
    )
