"""One file for each recipe: which statistics it needs, and the factors that it makes of them."""

from loraga.recipes.lora_ga import LoraGA
from loraga.recipes.recipe import Recipe
from loraga.recipes.whitened import Whitened

RECIPES: dict[str, Recipe] = {"lora-ga": LoraGA(), "whitened": Whitened()}
