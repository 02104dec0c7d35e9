import copy
import functools

import pytest
import shop


@pytest.fixture(scope="session")
def shop_model():
    """Returns a function of a method name that returns a copy of a cached shop model."""
    fit_cached = functools.cache(
        lambda method: shop.fit_model(method, shop.generate_orders(), shop.generate_catalogue())
    )
    return lambda method: copy.copy(fit_cached(method))


@pytest.fixture(params=shop.METHODS)
def any_model(request, shop_model):
    return shop_model(request.param)


@pytest.fixture(params=[name for name in shop.METHODS if name not in ("trending", "popular")])
def personalised_model(request, shop_model):
    return shop_model(request.param)
