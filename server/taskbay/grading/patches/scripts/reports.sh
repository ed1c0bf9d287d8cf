# Prints the JUnit reports of the last test run: those asked for, then those that Maven and Gradle write unasked.
find "$reports" -name '*.xml' -type f -exec cat {} +
find . \( -name .git -o -name node_modules \) -prune -o -name 'TEST-*.xml' -type f -newer "$reports/started" -exec cat {} +
rm -rf "$reports"
