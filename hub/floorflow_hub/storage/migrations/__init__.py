"""The schema of floorflow.db, as one module for each migration, applied in order of name.

A module `mNNN_NAME` has a function `migrate_schema`, and is recorded in the database as NAME. A
released migration must always create the same schema. To change the schema, add a module.
"""

import importlib
import pkgutil

from sqlite_utils import Migrations

migrations = Migrations("floorflow")
for _module_name in sorted(module.name for module in pkgutil.iter_modules(__path__)):
    migrations(name=_module_name.partition("_")[2])(
        importlib.import_module(f".{_module_name}", __name__).migrate_schema
    )
