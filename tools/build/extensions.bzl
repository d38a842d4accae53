"""tessera_dependencies under Bzlmod."""

load(":repositories.bzl", "tessera_dependencies")

def _dependencies(ctx):
    given = [tag for module in ctx.modules if module.is_root for tag in module.tags.use]
    if len(given) > 1:
        fail("Give `use` once, with all of its arguments.")
    if given:
        tessera_dependencies(absl = given[0].absl, libtorch = given[0].libtorch)
    else:
        tessera_dependencies()

dependencies = module_extension(
    implementation = _dependencies,
    tag_classes = {
        "use": tag_class(
            doc = "The root module's own Abseil or libtorch, as for tessera_dependencies.",
            attrs = {"absl": attr.label(), "libtorch": attr.label()},
        ),
    },
)
