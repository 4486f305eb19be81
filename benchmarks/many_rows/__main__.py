from benchmarks.many_rows.jobs import main

if __name__ == "__main__":
    main()
