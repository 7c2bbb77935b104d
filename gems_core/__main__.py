from gems_core.startup.shadowing import standard_library_first

if __name__ == "__main__":
    # python -m puts the current folder first on the path, and that is where the user's script is.
    with standard_library_first():
        from gems_core.cli.main import main

        main()
